//! `GET /containers/{name}/top`. Docker runs the host's `ps`, which cannot see into a VM, so we lay out its columns.

use std::time::SystemTime;

use bulkhead_protocol::ProcessInfo;
use serde_json::json;

use super::format;
use super::request::Request;
use super::response::{self, Answer};
use crate::error::{Error, Result};

const FULL: &str = "user=UID,pid,ppid,c,stime,tty=TTY,time,cmd";
const USER: &str = "user,pid,pcpu,pmem,vsz,rss,tty=TTY,stat,start,time,args";
const SHORT: &str = "pid,tty=TTY,time,comm=CMD";

type Cell = fn(&ProcessInfo) -> String;

fn cpu_percent(process: &ProcessInfo) -> f64 {
    100.0 * process.cpu_time.as_secs_f64() / process.age.as_secs_f64().max(0.01)
}

fn clock(seconds: u64) -> String {
    format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

fn start_time(process: &ProcessInfo) -> String {
    let started = SystemTime::now()
        .checked_sub(process.age)
        .map(format::timestamp)
        .unwrap_or_default();
    started
        .strftime(if process.age.as_secs() < 86_400 {
            "%H:%M"
        } else {
            "%b%d"
        })
        .to_string()
}

/// A keyword of `ps -o`, with an optional `=TITLE`.
fn column(specification: &str) -> Option<(&str, Cell)> {
    let (keyword, own_title) = specification
        .split_once('=')
        .map_or((specification, None), |(keyword, title)| {
            (keyword, Some(title))
        });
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
        "time" => ("TIME", |process| clock(process.cpu_time.as_secs())),
        "etime" => ("ELAPSED", |process| clock(process.age.as_secs())),
        "comm" => ("COMMAND", |process| process.name.clone()),
        "args" | "command" => ("COMMAND", |process| process.command.clone()),
        "cmd" => ("CMD", |process| process.command.clone()),
        _ => return None,
    };
    Some((own_title.unwrap_or(title), cell))
}

fn columns(arguments: &str) -> Option<Vec<(&str, Cell)>> {
    let (mut words, mut layout, mut chosen) = (arguments.split_whitespace(), SHORT, Vec::new());
    while let Some(word) = words.next() {
        let (flags, list) = word
            .split_once('o')
            .map_or((word, None), |(flags, list)| (flags, Some(list)));
        for flag in flags.chars() {
            match flag {
                'u' => layout = USER,
                'f' if layout == SHORT => layout = FULL,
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
        .map(column)
        .collect()
}

pub async fn top(request: Request) -> Result<Answer> {
    let arguments = request.text("ps_args").unwrap_or("-ef");
    let unknown = || {
        Error::Invalid(format!(
            "Bulkhead does not support ps_args {arguments:?}: use -ef, aux or -o COLUMNS"
        ))
    };
    let (titles, cells): (Vec<_>, Vec<_>) =
        columns(arguments).ok_or_else(unknown)?.into_iter().unzip();
    let processes = request.container()?.processes().await?;
    let rows: Vec<Vec<_>> = processes
        .iter()
        .map(|process| cells.iter().map(|cell| cell(process)).collect())
        .collect();
    Ok(response::json(
        &json!({"Titles": titles, "Processes": rows}),
    ))
}
