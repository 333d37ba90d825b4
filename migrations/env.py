"""Alembic's environment script. It runs in the transaction that `database.connect_database` begins."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
