"""What a backup holds. It is a tar archive that is compressed with gzip, whose checksum covers all of it.

backup.json                    the format's number, and when and by which version it was made
boxd.db                        the database
boxd.toml                      the policy, if there was one
homes/GROUP/NAME/record.json   a kept HOME's path in a sandbox, and its labels
homes/GROUP/NAME/home/...      its files, with each directory before its entries
bundles/DIGEST/archive.mcpb    each bundle that a saved server has
end                            how many files were left out. A backup that failed halfway lacks it
"""

FORMAT = 1
MANIFEST = "backup.json"
CONFIG = "boxd.toml"
HOMES = "homes"
RECORD = "record.json"
FILES = "home"
END = "end"
# Restoring opens each file by its whole path, which the kernel limits to 4096 bytes.
MAX_PATH_BYTES = 3000
# In seconds since 1970. No time in a backup is later.
LATEST_TIME = 2**35
