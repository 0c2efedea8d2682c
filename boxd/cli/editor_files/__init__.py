"""The work behind `boxd wrap`, `unwrap`, `import` and `export`: asking the daemon and the user, and reporting.

`boxd.editors` reads and rewrites the files themselves.
"""
