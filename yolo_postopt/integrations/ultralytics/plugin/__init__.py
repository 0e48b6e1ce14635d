"""The wrappers through which Ultralytics' methods and its command accept `postprocess=`."""
