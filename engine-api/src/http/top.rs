//! `docker top`. Docker runs the host's `ps`, which cannot see into a VM. So the guest lists its processes, and this file
//! parses the common options of `ps` and lays out the same columns.

use std::time::SystemTime;

use bollard_stubs::models::ContainerTopResponse;
use bulkhead_protocol::ProcessInfo;

use super::format;
use super::request::Request;
use super::response::{self, Answer};
use crate::error::{Error, Result};

/// The columns of `ps -f`, in the syntax of `ps -o`.
const FULL_FORMAT: &str = "user=UID,pid,ppid,c,stime,tty=TTY,time,cmd";
/// The columns of `ps u`.
const USER_FORMAT: &str = "user,pid,pcpu,pmem,vsz,rss,tty=TTY,stat,start,time,args";
/// The columns of a plain `ps`.
const DEFAULT_FORMAT: &str = "pid,tty=TTY,time,comm=CMD";

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

/// Writes one process's entry in a column.
type Cell = fn(&ProcessInfo) -> String;

struct Column<'a> {
    title: &'a str,
    cell: Cell,
}

fn cpu_percent(process: &ProcessInfo) -> f64 {
    100.0 * process.cpu_time.as_secs_f64() / process.age.as_secs_f64().max(0.01)
}

fn hours_minutes_seconds(seconds: u64) -> String {
    format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// Writes when a process started: the time of day for the first 24 hours, and then the date.
fn start_time(process: &ProcessInfo) -> String {
    let started = SystemTime::now()
        .checked_sub(process.age)
        .map(format::timestamp)
        .unwrap_or_default();
    started
        .strftime(if process.age.as_secs() < SECONDS_PER_DAY {
            "%H:%M"
        } else {
            "%b%d"
        })
        .to_string()
}

/// Parses a keyword of `ps -o`, with an optional `=TITLE`.
fn parse_column(specification: &str) -> Option<Column<'_>> {
    let (keyword, own_title) = match specification.split_once('=') {
        Some((keyword, title)) => (keyword, Some(title)),
        None => (specification, None),
    };
    let (title, cell): (&str, Cell) = match keyword {
        "pid" => ("PID", |process| process.pid.to_string()),
        "ppid" => ("PPID", |process| process.parent.to_string()),
        "uid" => ("UID", |process| process.uid.to_string()),
        "user" => ("USER", |process| process.user.clone()),
        "c" => ("C", |process| format!("{:.0}", cpu_percent(process))),
        "pcpu" | "%cpu" => ("%CPU", |process| format!("{:.1}", cpu_percent(process))),
        "pmem" | "%mem" => ("%MEM", |process| {
            format!("{:.1}", 100.0 * process.memory_share)
        }),
        "vsz" => ("VSZ", |process| (process.virtual_memory >> 10).to_string()),
        "rss" => ("RSS", |process| (process.resident_memory >> 10).to_string()),
        "tty" => ("TT", |process| {
            process
                .terminal
                .map_or_else(|| "?".to_owned(), |number| format!("pts/{number}"))
        }),
        "stat" => ("STAT", |process| process.state.clone()),
        "stime" => ("STIME", start_time),
        "start" => ("START", start_time),
        "time" => ("TIME", |process| {
            hours_minutes_seconds(process.cpu_time.as_secs())
        }),
        "etime" => ("ELAPSED", |process| {
            hours_minutes_seconds(process.age.as_secs())
        }),
        "comm" => ("COMMAND", |process| process.name.clone()),
        "args" | "command" => ("COMMAND", |process| process.command.clone()),
        "cmd" => ("CMD", |process| process.command.clone()),
        _ => return None,
    };
    Some(Column {
        title: own_title.unwrap_or(title),
        cell,
    })
}

/// Returns the columns that the `arguments` of `ps` ask for, or `None` if any of them is unknown.
fn parse_arguments(arguments: &str) -> Option<Vec<Column<'_>>> {
    let mut words = arguments.split_whitespace();
    let mut layout = DEFAULT_FORMAT;
    let mut chosen = Vec::new();
    while let Some(word) = words.next() {
        // The list of an `o` is the rest of its word, or else the next word.
        let (flags, list) = match word.split_once('o') {
            Some((flags, list)) => (flags, Some(list)),
            None => (word, None),
        };
        for flag in flags.chars() {
            match flag {
                'u' => layout = USER_FORMAT,
                'f' if layout == DEFAULT_FORMAT => layout = FULL_FORMAT,
                // Every process is listed at full width anyway.
                '-' | 'A' | 'a' | 'e' | 'f' | 'w' | 'x' => {}
                _ => return None,
            }
        }
        if let Some(list) = list {
            chosen.push(if list.is_empty() { words.next()? } else { list });
        }
    }
    if chosen.is_empty() {
        chosen.push(layout);
    }
    chosen
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(parse_column)
        .collect()
}

/// Handles `GET /containers/{name}/top`.
pub async fn top(request: Request) -> Result<Answer> {
    let arguments = request.param("ps_args").unwrap_or("-ef");
    let Some(columns) = parse_arguments(arguments) else {
        return Err(Error::Invalid(format!(
            "Bulkhead does not support ps_args {arguments:?}: use -ef, aux or -o COLUMNS"
        )));
    };
    let processes = request.container()?.processes().await?;
    let row = |process| {
        columns
            .iter()
            .map(|column| (column.cell)(process))
            .collect()
    };
    Ok(response::json(&ContainerTopResponse {
        titles: Some(
            columns
                .iter()
                .map(|column| column.title.to_owned())
                .collect(),
        ),
        processes: Some(processes.iter().map(row).collect()),
    }))
}
