"""Turns a spec into a plan, or refuses it. Nothing reaches a backend except as a plan.

Start at `planner`, which joins three kinds of work:

- Deciding does no I/O: `deciding`, `invocation`, `profiles`, `remote`, `hosts` and `narrowing`.
- Resolving looks at the host's files: `resolving`, `paths`, `project`, `installer_env`, `interpreter` and `acl`.
- Advising guesses what a server lacks, and never changes a plan: `advising`, `needs` and `addresses`.
"""
