#!/bin/sh
set -eu
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH

mkdir -p "$PGDATA"
if [ "$(id -u)" = 0 ]; then
	chown -R postgres:postgres "$PGDATA"
	chmod 700 "$PGDATA"
	exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi

if [ ! -s "$PGDATA/PG_VERSION" ]; then
	echo "$POSTGRES_PASSWORD" >/tmp/password
	initdb --username postgres --pwfile /tmp/password --auth-local trust --auth-host scram-sha-256
	rm /tmp/password
	echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c 'listen_addresses=*' -c jit=off "$@"
