"""Tries the most downloaded servers as a new user would. docs/compatibility.md has the method and the results.

servers     reads servers.toml, which has each server's entry, its stand-in and its calls
stand_ins   the web server and the database that take the place of outside hosts
wrapping    writes an editor's file, wraps it, and takes the outside hosts out of it
trial       starts a wrapped entry, and checks its answers
report      the table
"""
