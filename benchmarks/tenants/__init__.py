"""Measures a daemon that serves many tenants.

population.py    fills a daemon with servers, agents and HTTP sessions
routes.py        compares the cost of each route on that daemon with its cost on one of a tenth of the size
trials.py        runs each kind of misbehaviour, and notes what the daemon and the others made of it
bystanders.py    the quiet tenant, the admin and the console, who are at work meanwhile
chores.py        the burdens that come from an admin, and not from a tenant
report.py        presents the results
"""
