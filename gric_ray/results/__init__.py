"""The result folder: what it holds, how it is read, and how it changes without losing anything.

`folder.ResultFolder` reads it, `writer.FolderWriter` makes every change to it, and `records` are what it remembers.
"""
