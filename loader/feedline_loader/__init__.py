"""From a recipe and sample ids to arrays: sources, random draws and engines. No sockets."""
