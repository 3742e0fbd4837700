#!/bin/sh
# Clones a repository, and writes a tar of its files to standard output. It runs in a VM, with the host's programs.
#
#   git.sh REF DIRECTORY SHOWN_URL KEEP_GIT_DIRECTORY CHECKSUM
#
# The URL, which may have a password, is in REPOSITORY. KEEP_GIT_DIRECTORY and CHECKSUM may be empty.
set -eu
ref=$1 directory=$2 shown_url=$3 keep_git_directory=$4 checksum=$5
exec 3>&1 >&2

fail() {
  echo "$*"
  exit 1
}

command -v git >/dev/null || fail "git is not installed on the daemon's host"
# ssh does not run for a user who has no name.
echo 'root:x:0:0::/root:/bin/sh' >/etc/passwd
export HOME=/root GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https:git:ssh
export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=accept-new -o BatchMode=yes'
mkdir -p /root /tmp /checkout
cd /checkout
git -c init.defaultBranch=main init --quiet --template=
git remote add -- origin "$REPOSITORY"

# Some servers have no shallow fetches, and none finds a commit by the start of its hash.
if git fetch --quiet --depth=1 -- origin "$ref" || git fetch --quiet -- origin "$ref"; then
  git checkout --quiet FETCH_HEAD
else
  git fetch --quiet --tags origin
  git rev-parse --quiet --verify "$ref^{commit}" >/dev/null || fail "the repository has no ref $ref"
  git checkout --quiet --detach "$ref"
fi
commit=$(git rev-parse HEAD)
case $commit in
  "$checksum"*) echo "$commit" ;;
  *) fail "expected checksum to match $checksum, got $commit" ;;
esac
if [ -e .gitmodules ]; then git submodule update --quiet --init --recursive; fi

if [ "$keep_git_directory" ]; then
  git remote set-url origin "$shown_url"
  # These hold times or the URL. With them, no two clones would have the same files, and no step would be cached.
  rm -rf .git/logs .git/FETCH_HEAD .git/index
  git read-tree HEAD
else
  find . -name .git -prune -exec rm -rf {} +
fi
cd -P "./$directory" 2>/dev/null || fail "the repository has no directory $directory"
case $PWD/ in
  /checkout/*) tar -cf - . >&3 ;;
  *) fail "the directory $directory leads out of the repository" ;;
esac
