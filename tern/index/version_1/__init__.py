"""Support for index format 1. Such an index opens as it is, and its first change migrates it to the present format.

Each function here may be called on any index, and has no effect on one of a later format.
"""
