"""Holds a package for each kind of question answering. `base.py` defines their interface, and picks one."""
