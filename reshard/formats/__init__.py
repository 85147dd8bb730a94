"""One module or folder per format. A format says where bytes lie; the engine moves them."""
