"""What pickles of format 1 import as `isolate.diagnosis`."""

from isolate._released import provide_modules_under

provide_modules_under("isolate.diagnosis")
