"""Support code for the compatibility tests: the engine under test, registries, images and clients.

The fixtures that tests ask for are in fixtures.py, mount_fixtures.py and network_fixtures.py.
"""
