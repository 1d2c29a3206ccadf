"""Every patch to another library, and every use of its private names, in one file for each library.

Look here first when an upgrade breaks something. `tests/compat` shows that each patch is still needed.
"""
