use std::borrow::Cow;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::cursor::MAX_DEPTH;
use super::*;

const BOTH: [Serialization; 2] = [Serialization::HESSIAN2, Serialization::FASTJSON2];
const KRYO: Serialization = Serialization(8);
const ECHO: Call<'_> = Call {
    service: "demo.Orders",
    version: "1.0.0",
    group: Some("blue"),
    method: "echo",
    argument: "",
    two_way: true,
};

fn captured(serialization: Serialization, name: &str) -> Vec<u8> {
    let name = format!("{serialization} {name}");
    captures().find(|(found, _)| *found == name).unwrap().1
}

fn split(frame: &[u8]) -> (Header, &[u8]) {
    let (header, body) = frame.split_first_chunk().unwrap();
    let header = Header::parse(header).unwrap();
    assert_eq!(header.len as usize, body.len());
    (header, body)
}

fn invocation(frame: &[u8]) -> Invocation<'_> {
    let (header, body) = split(frame);
    Invocation::parse(header.serialization(), body).unwrap()
}

/// The group of a hessian2 call whose one argument is these bytes.
fn group_after(argument: &[u8]) -> Result<Option<String>, DecodeError> {
    let body = [b"\0\0\0\0\x02[I", argument, b"H\x05group\x04blueZ"].concat();
    let group = Invocation::parse(Serialization::HESSIAN2, &body)?.group()?;
    Ok(group.map(Cow::into_owned))
}

#[test]
fn headers_survive_a_round_trip() {
    for (_, frame) in captures() {
        assert_eq!(split(&frame).0.to_bytes(), frame[..HEADER_LEN]);
    }
    let error = Header::parse(b"GET / HTTP/1.1\r\n").unwrap_err();
    assert!(error.to_string().contains("[47, 45]"), "{error}");
}

#[test]
fn events_match_javas_byte_for_byte() {
    for serialization in BOTH {
        for (name, event) in [
            ("heartbeat", Event::Heartbeat),
            ("read-only", Event::ReadOnly),
        ] {
            let frame = captured(serialization, name);
            let (header, body) = split(&frame);
            assert_eq!(Event::parse(&header, body), event);
            assert_eq!(event_frame(event, serialization, header.id), frame);
        }
        let heartbeat = captured(serialization, "heartbeat");
        let (header, body) = split(&heartbeat);
        let reply = heartbeat_reply(&header, body);
        assert_eq!(reply, captured(serialization, "heartbeat-reply"));
    }
}

#[test]
fn every_event_is_read_as_written() {
    use Event::{Heartbeat, Other, ReadOnly, Writeable};
    for serialization in [Serialization::HESSIAN2, Serialization::FASTJSON2, KRYO] {
        for event in [Heartbeat, ReadOnly, Writeable, Other] {
            let frame = event_frame(event, serialization, 1);
            let (header, body) = split(&frame);
            assert_eq!(Event::parse(&header, body), event);
        }
    }
}

#[test]
fn a_notice_is_recognised_in_javas_own_serialization() {
    let frame = event_frame(Event::ReadOnly, Serialization::HESSIAN2, 1);
    let mut header = split(&frame).0;
    header.flags = header.flags & 0xe0 | 3;
    let body = b"\xac\xed\x00\x05\x77\x01\x01\x74\x00\x01R";
    assert_eq!(Event::parse(&header, body), Event::ReadOnly);
}

#[test]
fn javas_calls_name_their_target_whatever_precedes_the_attachments() {
    for serialization in BOTH {
        for (name, version, method, group) in [
            ("echo", "1.2.0", "echo", Some("blue")),
            ("ping", "1.2.0", "ping", Some("blue")),
            // Nested and cyclic objects, collections, every kind of number, and a decoy "group".
            ("place", "1.2.0", "place", Some("blue")),
            ("watch", "1.2.0", "watch", Some("blue")),
            ("generic", "1.2.0", "echo", Some("blue")),
            ("object-attachments", "1.2.0", "echo", None),
            ("no-version", "0.0.0", "echo", Some("蓝色")),
        ] {
            let frame = captured(serialization, &format!("{name}-request"));
            let call = invocation(&frame);
            assert!(matches!(call.service, Cow::Borrowed("demo.Cap$Orders")));
            assert_eq!((&*call.version, &*call.method), (version, method));
            let found = call.group();
            assert_eq!(found, Ok(group.map(Cow::from)), "{serialization} {name}");
            assert_eq!(has_callback(split(&frame).1), name == "watch");
        }
    }
}

#[test]
fn javas_strings_are_read_in_every_encoding() {
    for serialization in BOTH {
        let frame = captured(serialization, "echo-request");
        let argument = invocation(&frame).string_argument().unwrap();
        assert_eq!(argument, "héllo 订单 😀");
        for (name, value) in [
            ("echo-reply", Some("héllo 订单 😀")),
            ("latin-reply", Some("héllo")),
            ("chinese-reply", Some("订单已经支付完成")),
            ("ping-reply", None),
            ("undecodable-reply", None),
        ] {
            let frame = captured(serialization, name);
            let (header, body) = split(&frame);
            assert_eq!(reply_string(&header, body).as_deref(), value);
        }
    }
}

#[test]
fn only_a_refusal_proves_that_a_call_never_ran() {
    let quoted = "java.lang.IllegalStateException: \
        org.apache.dubbo.remoting.RemotingException: Not found exported service";
    for serialization in BOTH {
        let error = |status, message| error_reply(1, serialization, status, message);
        for (frame, proven) in [
            (captured(serialization, "not-exported-reply"), true),
            (captured(serialization, "undecodable-reply"), true),
            (captured(serialization, "echo-reply"), false),
            (error(status::THREADPOOL_EXHAUSTED, ""), true),
            (error(status::SERVICE_ERROR, quoted), false),
            (error(status::SERVER_ERROR, ""), false),
            (error(status::BAD_RESPONSE, ""), false),
            (error(status::SERIALIZATION_ERROR, ""), false),
        ] {
            let (header, body) = split(&frame);
            assert_eq!(never_ran(&header, body), proven, "{header:?}");
        }
    }
}

#[test]
fn an_error_is_bounded_and_falls_back_to_hessian2() {
    let frame = error_reply(7, KRYO, status::SERVER_ERROR, &"订".repeat(MAX_PAYLOAD / 3));
    let (header, body) = split(&frame);
    assert_eq!(header.serialization(), Serialization::HESSIAN2);
    assert_eq!(error_message(&header, body), Some("订".repeat(21845)));
}

#[test]
fn other_serializations_are_refused_by_name() {
    let error = Invocation::parse(KRYO, b"").unwrap_err();
    assert!(error.to_string().contains("serialization 8"), "{error}");
}

#[test]
fn hessian2s_rarer_forms_are_skipped() {
    for argument in [
        &b"A\0\x02abA\0\x01c\x21d"[..],
        b"R\0\x02abS\0\x01c",
        b"U\x04[int\x91\x92Z",
        b"WWZM\x90\x91NZZ",
        b"X\x92K\0\0\0\0Y\0\0\0\0",
        b"C\x01a\x90C\x01b\x91\x01xO\x91\x60",
    ] {
        assert_eq!(group_after(argument), Ok(Some("blue".into())));
    }
}

#[test]
fn nesting_and_lengths_are_bounded() {
    let nested = |depth| [vec![0x79; depth], vec![b'N']].concat();
    assert_eq!(group_after(&nested(MAX_DEPTH)), Ok(Some("blue".into())));
    assert_eq!(group_after(&nested(1 << 20)), Err(DecodeError::TooDeep));
    assert!(group_after(b"XI\x7f\xff\xff\xff").is_err());

    let mut body = b"\0\0\0\x01\x49".repeat(5);
    body.extend(b"\0\x10\0\x02\xa6\x49");
    body.extend(vec![0x95; 1 << 20]);
    let call = Invocation::parse(Serialization::FASTJSON2, &body).unwrap();
    assert_eq!(call.group(), Err(DecodeError::TooDeep));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0xdabb),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn calls_and_replies_are_read_as_written(
        serialization in prop::sample::select(&BOTH[..]),
        (id, two_way) in any::<(u64, bool)>(),
        group in prop::option::of(".+"),
        text in "[a-z]{0,64}|.{0,64}",
        repeats in prop_oneof![8 => 1..2_usize, 1 => 1..1500_usize],
    ) {
        let text = text.repeat(repeats);
        let call = Call { group: group.as_deref(), argument: &text, two_way, ..ECHO };
        let frame = request_frame(id, serialization, &call);
        let (header, read) = (split(&frame).0, invocation(&frame));
        prop_assert_eq!((header.id, header.is_request(), header.is_two_way()), (id, true, two_way));
        prop_assert_eq!(read.group()?, call.group.map(Cow::from));
        prop_assert_eq!(read.string_argument()?, call.argument);

        let frame = string_reply(id, serialization, &text);
        let (header, body) = split(&frame);
        prop_assert_eq!(reply_string(&header, body), Some(Cow::from(&text)));
    }

    #[test]
    fn damaged_frames_never_panic(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..8),
        cut in prop::option::of(any::<prop::sample::Index>()),
    ) {
        static FRAMES: std::sync::LazyLock<Vec<(&str, Vec<u8>)>> =
            std::sync::LazyLock::new(|| captures().collect());
        for (_, frame) in &*FRAMES {
            let (header, body) = split(frame);
            let mut body = body.to_vec();
            for (at, byte) in &damage {
                *at.get_mut(&mut body) = *byte;
            }
            body.truncate(cut.map_or(usize::MAX, |cut| cut.index(body.len())));
            Event::parse(&header, &body);
            never_ran(&header, &body);
            reply_string(&header, &body);
            if let Ok(call) = Invocation::parse(header.serialization(), &body) {
                let _ = (call.group(), call.string_argument());
            }
        }
    }
}
