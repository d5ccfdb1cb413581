"""The two ways of doing a rank's imports ahead of time: the standby and the fork template."""
