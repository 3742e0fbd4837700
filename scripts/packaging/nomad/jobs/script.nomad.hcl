# Runs a script that is not trusted, with no network and a limit on its time:
#
#   nomad job run script.nomad.hcl
#   echo 'echo hello' | nomad job dispatch script -
job "script" {
  type = "batch"

  parameterized {
    payload = "required"
  }

  group "run" {
    restart {
      attempts = 0
    }

    reschedule {
      attempts = 0
    }

    task "script" {
      driver = "docker"

      dispatch_payload {
        file = "script.sh"
      }

      config {
        image = "busybox:stable"
        args  = ["sh", "/local/script.sh"]
        # Names with dots need this form, a list of one map.
        labels = [{
          "bulkhead.egress" = "none"
          "bulkhead.ttl"    = "10m"
        }]
      }

      resources {
        memory = 128
      }
    }
  }
}
