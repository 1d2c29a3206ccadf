"""The fork server imports this last. A collection in a rank would otherwise copy every page that it inherited."""

import gc

gc.freeze()
