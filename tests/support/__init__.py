"""What the tests share.

setups     the device lists and transports that each exactness test runs on
parity     runs a script plainly and through abreast, and compares every number
witness    counts the work that each process does, without asking abreast
"""
