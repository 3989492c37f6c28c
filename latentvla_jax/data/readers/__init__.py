"""One reader per dataset. Each returns a `Dataset`, whose parts are loaded one at a time.

A reader becomes a source of the `prepare` command in `cli/prepare.py`.
"""
