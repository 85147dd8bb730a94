"""Boxes, meshes, placements, specs and layouts: arithmetic only."""
