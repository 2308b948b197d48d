"""Implements the HTTP server. Importing any module here needs the extra `serve`."""
