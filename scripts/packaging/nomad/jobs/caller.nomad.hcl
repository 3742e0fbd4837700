# Calls every instance of the service web, which it finds through Nomad's service discovery.
job "caller" {
  task "caller" {
    driver = "docker"

    # Nomad rewrites this file as instances come and go.
    template {
      data        = "{{ range nomadService \"web\" }}http://{{ .Address }}:{{ .Port }}/\n{{ end }}"
      destination = "local/addresses"
      change_mode = "noop"
    }

    config {
      image = "busybox:stable"
      init  = true
      args  = ["sh", "-c", "while sleep 2; do xargs -rn1 wget -qO- </local/addresses; done"]
    }

    resources {
      memory = 64
    }
  }
}
