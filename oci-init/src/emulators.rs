//! Runs programs of other architectures, through emulators that the host sends and binfmt_misc starts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

use bulkhead_protocol::{Emulator, Reply};
use rustix::mount::MountFlags;

use crate::error::Context;
use crate::{kernel, lock};

/// Has each emulator's program.
const PROGRAMS: &str = "/emulators";
/// Where binfmt_misc is mounted.
const REGISTRY: &str = "/binfmt_misc";
/// Keep the program's `argv[0]`, pass it as a descriptor, take its setuid bits, and open the emulator now, so that no
/// container needs it in its root.
const FLAGS: &str = "POCF";

/// Stores the emulator that `program` has, and registers it, unless an earlier container has brought it.
pub fn add(emulator: &Emulator, mut program: impl Read) -> Reply<()> {
    static ADDING: Mutex<()> = Mutex::new(());
    let _adding = lock(&ADDING);
    let name = &emulator.name;
    if Path::new(REGISTRY).join(name).exists() {
        return Ok(io::copy(&mut program, &mut io::sink()).map(drop)?);
    }
    let register = format!("{REGISTRY}/register");
    if !Path::new(&register).exists() {
        kernel::mount(
            "binfmt_misc",
            REGISTRY,
            "binfmt_misc",
            MountFlags::empty(),
            "",
        )?;
    }
    let path = format!("{PROGRAMS}/{name}");
    let mut store = || {
        fs::create_dir_all(PROGRAMS)?;
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o755);
        io::copy(&mut program, &mut options.open(&path)?)
    };
    store().context(format_args!("store {name}"))?;
    let escape =
        |bytes: &[u8]| -> String { bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect() };
    let (magic, mask) = (escape(&emulator.magic), escape(&emulator.mask));
    fs::write(
        register,
        format!(":{name}:M::{magic}:{mask}:{path}:{FLAGS}"),
    )
    .context(format_args!("register {name}"))
}
