# Two web servers on different nodes, with a health check and rolling updates.
variable "greeting" {
  default = "Hello"
}

job "web" {
  group "web" {
    count = 2

    constraint {
      distinct_hosts = true
    }

    update {
      max_parallel     = 1
      min_healthy_time = "2s"
    }

    # This block has no mode: the task's ports are published on the node.
    network {
      port "http" {
        to = 8080
      }
    }

    service {
      name     = "web"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "server" {
      driver = "docker"

      template {
        data        = "${var.greeting} from {{ env \"node.unique.name\" }}\n"
        destination = "local/index.html"
      }

      config {
        image = "busybox:stable"
        init  = true
        args  = ["httpd", "-f", "-p", "8080", "-h", "/local"]
        ports = ["http"]
      }

      resources {
        memory = 64
      }
    }
  }
}
