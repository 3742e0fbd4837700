//! What the daemon asks of a runner. Runners outlive upgrades, so this only ever grows.
//!
//! Each request has a connection of its own. It opens with the version byte, which carries any files, and then uses
//! the guest protocol's frames. The verbs follow containerd's task API.

use std::time::Duration;

use bulkhead_protocol::{EtcFiles, Limits};
use serde::{Deserialize, Serialize};

use crate::network::{Peer, Port, Settings};
use crate::task::{RestartPolicy, Task};

pub const VERSION: u8 = 1;

/// Each is answered by a `Reply`, of `()` unless stated.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// No reply; a byte follows each entry in the journal. A runner without a task ends when this closes.
    Watch,
    /// Files: the container's disk, then the image's deltas. The guest mounts them.
    Create(EtcFiles),
    /// Files: two empty disks. Replies once the guest has been through a start on them, or has been claimed.
    Rehearse,
    /// File: an empty one, for a snapshot of a VM that has had no container.
    SaveTemplate,
    /// File: the template of this VM, which has had no container. It notes there which pages it has touched.
    RecordWorkingSet,
    /// Lets a VM that was restored from a template run.
    Proceed,
    /// Files: an empty one for the snapshot, and one of holes for the disk. Replies with the build of the image's disk.
    /// The workload stays frozen until the daemon sends a frame or hangs up. A second reply says that it thawed.
    Checkpoint,
    /// As `Create`, for a VM that was restored from a checkpoint. `Start` then resumes its workload.
    Restore(EtcFiles),
    /// File: the link to the file server.
    AttachFiles,
    /// After the reply, each connection that the guest makes to one of this many sockets is sent as a file, with the
    /// socket's number as its byte.
    Relay(u8),
    /// Files: the journal, the log.
    Start(Box<Task>),
    /// Replies with the bytes of output so far. Frames of the workload's output follow.
    Output,
    /// No reply. The frames that follow go to the workload's input; an end frame closes it.
    Input,
    Kill(Kill),
    Pause,
    Resume,
    Update {
        limits: Limits,
        restart: RestartPolicy,
    },
    /// Replaces the gateway's settings.
    Network(Settings),
    /// File: the link to this peer. It replaces any peer with that address.
    Link(Peer),
    /// Gives the peer with that address these names.
    RenamePeer(Peer),
    /// Files: a bound socket for each of these ports of the guest.
    Publish(Vec<Port>),
    /// Replies with the time since the last inbound connection or packet, if there has been one.
    Quiet,
    /// After the reply, the connection is one to the guest's init.
    Connect,
    /// Files: an empty delta to write, then the deltas below it.
    OpenLayer,
    /// Makes that delta final.
    SealLayer,
    /// No reply. The runner ends, having saved the guest's writes if asked.
    Shutdown {
        save: bool,
    },
}

/// A signal for the workload.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Kill {
    /// Its number.
    pub signal: i32,
    /// What the sender means by it.
    pub intent: Intent,
    /// When SIGKILL follows, if the workload is still there.
    pub deadline: Option<Duration>,
}

/// What a signal is meant to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// Only to be delivered.
    Notify,
    /// The user wants the workload to end, and not to be restarted.
    Stop,
    /// The engine is going down. The workload ends, and its policy still holds when the engine is back.
    Suspend,
}
