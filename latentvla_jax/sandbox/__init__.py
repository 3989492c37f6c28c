"""The built-in driving simulator: seeded scenes, an expert driver, a renderer and exact labels."""
