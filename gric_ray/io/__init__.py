"""Reads and writes files at any local path or URL, atomically and with retries."""
