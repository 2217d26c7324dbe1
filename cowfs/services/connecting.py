"""Connections to PostgreSQL, with errors that say what to do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cowfs.errors import Error, how_to_add
from cowfs.services import urls
from cowfs.text import printable

try:
    import psycopg
    from psycopg import sql
except ImportError as error:
    raise Error(
        f"A PostgreSQL service needs the extra `postgres` ({error}).",
        hint=how_to_add("postgres"),
    ) from None

Connection = psycopg.Connection[tuple[Any, ...]]
APPLICATION = "cowfs"
"""Sessions under this name write only to databases that no client knows of yet."""
LOCK_WAIT = "10s"


class Unreachable(Error):
    """No session began."""


def for_cowfs(url: str) -> str:
    """The empty address keeps PGHOSTADDR from outranking the URL's host."""
    return urls.with_defaults(url, application_name=APPLICATION, connect_timeout="10", hostaddr="")


@contextmanager
def connected(url: str) -> Iterator[Connection]:
    try:
        connection = psycopg.connect(for_cowfs(url), autocommit=True, client_encoding="utf8")
    except psycopg.Error as error:
        raise Unreachable(
            f"Cannot connect to PostgreSQL: {_said(error)}.",
            hint="Check that the server runs. A password comes from PGPASSWORD or ~/.pgpass.",
        ) from None
    try:
        with connection:
            connection.execute(
                "set search_path = pg_catalog; set statement_timeout = 0; "
                "set default_transaction_read_only = off; set synchronous_commit = local"
            )
            yield connection
    except psycopg.Error as error:
        raise Error(
            f"PostgreSQL said: {_said(error)}.",
            hint="Check the server, and that the URL's role owns the database and has CREATEDB.",
        ) from None


@contextmanager
def beside(url: str) -> Iterator[Connection]:
    """To another database of the server, since none can be renamed or dropped from within."""
    other = "template1" if urls.database_of(url) == "postgres" else "postgres"
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(connected(urls.with_database(url, other)))
        except Unreachable as error:
            if "does not exist" not in str(error):
                raise
            connection = stack.enter_context(connected(urls.with_database(url, "template1")))
        yield connection


def value(connection: Connection, query: str, *arguments: object) -> Any:
    row = connection.execute(query.encode(), arguments or None).fetchone()
    return row[0] if row else None


def execute(connection: Connection, statement: str, *names: str, **values: object) -> None:
    """Each {} is one of the `names`, and each {key} one of the `values`."""
    literals = {key: sql.Literal(literal) for key, literal in values.items()}
    connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names), **literals))


def _said(error: Exception) -> str:
    return printable(" ".join(str(error).split()))[:600].rstrip(".?")
