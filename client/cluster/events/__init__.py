"""What happened when, on the hosts and in the client, for profiles and for TGD_DEBUG."""
