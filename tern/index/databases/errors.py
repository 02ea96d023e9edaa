"""How a database fails. No message may hold a URL's password: use `printable_url`."""

from tern.errors import TernError

UNAVAILABLE = "The database cannot be used now. The server's log has the cause."  # all that a server's clients learn


class DatabaseError(TernError):
    """The database cannot be used, as after a wrong password or without the collection.

    The message is for its operator. A server logs it, and tells its clients only that it is unavailable.
    """


class DatabaseDown(DatabaseError):
    """The database does not answer, so the same call may succeed later."""


class NotInDatabase(TernError):
    """Something that a local index can do, and a collection in a database cannot. A server's clients see it."""
