"""Files on a disk or in object storage: URLs, atomic writes, manifests and checksums."""
