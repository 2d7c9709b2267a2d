"""The HTTP clients and the load generator that all server backends share."""
