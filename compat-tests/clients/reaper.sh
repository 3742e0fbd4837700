#!/bin/sh
# Serves one client as Testcontainers' Ryuk does, which no distribution packages: it takes a filter,
# and once the client has gone, removes the containers that pass it.
set -eu

engine() { curl --silent --show-error --fail --unix-socket /var/run/docker.sock "$@"; }

read -r filter
label=$(echo "${filter#label=}" | tr -d '\r')
echo ACK
cat >/dev/null
engine --get --data all=1 --data-urlencode "filters={\"label\":[\"$label\"]}" http://localhost/containers/json |
  jq -r '.[].Id' | while read -r id; do
  engine --request DELETE "http://localhost/containers/$id?force=1&v=1"
done
