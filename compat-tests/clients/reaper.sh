#!/bin/sh
# Stands in for Testcontainers' Ryuk, which no distribution packages. It serves one client on stdin and
# stdout: it reads a label filter, and once the client has gone, removes the containers that match.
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
