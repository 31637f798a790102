"""How the work is dealt out, and the record of how it went.

shares   each device's rows, by fixed shares or measured speed, and within its memory
clock    times a replica's passes without waiting for its device
ledger   keeps those times and all else that the report shows
memory   each replica's peak memory
"""
