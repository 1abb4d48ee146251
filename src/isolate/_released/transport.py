"""What pickles of format 1 import as `isolate.transport`."""

from isolate._released import provide_modules_under

provide_modules_under("isolate.transport")
