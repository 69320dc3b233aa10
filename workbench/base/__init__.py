"""Files, hashes, progress and lineage. Imports no torch."""
