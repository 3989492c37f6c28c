"""Building blocks of the models: linear layers, attention, rematerialization and sharding."""
