# Runs once, and prints the kernel of its VM.
job "batch" {
  type = "batch"

  task "hello" {
    driver = "docker"

    config {
      image = "busybox:stable"
      args  = ["sh", "-c", "echo Hello from Linux $(uname -r)"]
    }
  }
}
