import pytest


@pytest.fixture
def sql(postgres_url):
    """Runs a statement in the test's database, and returns any rows."""
    import psycopg

    def run(statement):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description is not None else None

    return run


@pytest.fixture
def collection(postgres_url):
    """Reads `shop` in the test's database."""
    from tern.index.databases.connecting import open_collection

    opened = open_collection(postgres_url, "shop")
    yield opened
    opened.close()
