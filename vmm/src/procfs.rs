//! Reads the sizes that files in `/proc` state.

/// The line of `/proc/meminfo` with what the host can give out without swapping.
pub const AVAILABLE_MEMORY: &str = "MemAvailable:";

/// Finds a line such as `Pss:  1024 kB` in `text`, and returns its size in bytes. It is 0 if the line is missing.
pub fn size_field(text: &str, label: &str) -> u64 {
    let kibibytes = text.lines().find_map(|line| {
        let number = line.strip_prefix(label)?.split_whitespace().next()?;
        number.parse::<u64>().ok()
    });
    kibibytes.unwrap_or(0) << 10
}
