"""Backups of all that users have stored: the database, the kept HOMEs, and boxd.toml for reference.

This works on a home's files, in the process of the command and not in the daemon. So it needs no daemon that can start,
it holds up none that runs, and no token gives access to the secrets in a backup. All of it blocks.

writing.py makes a backup, with home_packing.py. unpacking.py checks one and stages it in the state directory, and
swapping.py puts what is staged in place, for whoever has the home's lock. layout.py names the parts of the archive, and
database_copy.py has the work on the database.
"""
