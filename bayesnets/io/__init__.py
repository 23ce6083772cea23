"""The file format and the ArviZ bridge. They know only xarray groups.

``files`` writes and reads one netCDF file, ``packing`` makes a group of nested arrays, and
``arviz_bridge`` hides the difference between the two lines of ArviZ.
"""
