"""Getting batches from servers: sockets, shared memory, failover and the private server."""
