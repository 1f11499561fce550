"""The keys and the invitations by which a host admits its clients."""
