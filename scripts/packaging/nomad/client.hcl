# What a Nomad client needs to run its tasks on Bulkhead. Put the servers' addresses, and any change to these values, in a file
# in /etc/nomad.d, which is read after this one.

data_dir = "/var/lib/bulkhead-nomad/state"

client {
  enabled          = true
  alloc_dir        = "/var/lib/bulkhead-nomad/alloc"
  alloc_mounts_dir = "/var/lib/bulkhead-nomad/mounts"

  # Nomad counts what tasks ask for, and not their VMs. These are for 16 allocations of one task each: see the manual's
  # cluster.md for other numbers.
  node_max_allocs = 16
  reserved {
    memory = 5120
  }

  # Any other driver would run a task outside a VM.
  options {
    "driver.allowlist" = "docker"
  }

  # For a constraint on ${meta.runtime}, in a cluster that has other nodes too.
  meta {
    runtime = "bulkhead"
  }
}

# Without this, Nomad collects no statistics of its tasks.
telemetry {
  publish_allocation_metrics = true
}

plugin "docker" {
  config {
    endpoint = "unix:///run/bulkhead/nomad/bulkhead.sock.proxy"
  }
}
