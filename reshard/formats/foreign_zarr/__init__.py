"""zarr groups and arrays that others wrote."""
