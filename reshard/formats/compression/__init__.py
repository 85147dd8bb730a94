"""Compressed streams as blobs, in bounded memory."""
