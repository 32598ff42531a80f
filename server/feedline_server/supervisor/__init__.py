"""Running a server process for each GPU behind one address, and restarting those that die."""
