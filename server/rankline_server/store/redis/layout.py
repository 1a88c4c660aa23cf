"""The keys of a Redis store, and the scripts that work on them.

A script is given every key that it touches in KEYS, as Redis requires. Besides those it takes one
JSON argument and returns one value, because redis-py spends microseconds of Python on every part
of a command or a reply.
"""

from __future__ import annotations

from rankline_contract.catalogue.trends import AWAY_SECONDS

from ..base import CHANGES_PAGE, FORMAT_VERSION, MOST_EVENTS_READ, VISIT_SECONDS, VISITS_PAGE

USERS, SESSIONS = "rankline:user:", "rankline:session:"
"""Followed by the user's id, or the session's hash: events, scored by time. Each is the JSON of
[time, received, item_id, type, request_id, any value, visit, id], where `visit` is the version of
its visit or 0. One of version 1 has its writer's name in place of the last two."""
VISITS = "rankline:visits"
"""The JSON of each visit, scored by its version."""
LAST_VISITS = "rankline:last-visits:"
"""Followed by the hash of an owner's key: for the key of each item, when the owner last came."""
LOGINS = "rankline:logins:"
"""Followed by the hash of the user's id: those of the sessions that logged in as that user."""
RECEIPTS = "rankline:receipts"
"""The ids that came from an `event_id`, scored by when they may be forgotten."""
CHANGES, VERSIONS = "rankline:changes", "rankline:versions"
UNPURGED = "rankline:unpurged"
"""Rises with each erasure, and is there while Redis's own files may hold one."""
PURGES = "rankline:purges"
"""The times at which those files will hold expired sessions."""
FORMAT = "rankline:format_version"
RECEIPT_1 = "rankline:receipt:"

KEYS_A_SCAN = 1_000
_MOST_SIFTED = 50_000

# Lua's numbers cannot hold an id, so it is cut from the text.
_KEEP_RECEIPT = """
local function keep_receipt(receipts, record, expiry)
  local id = string.match(record, ',(%-?%d+)%]$')
  if id then redis.call('ZADD', receipts, 'XX', expiry, id) end
end
"""
_PUT_CHANGES = """
local function put_changes(changes)
  local now = redis.call('TIME')
  local latest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]
  local version = math.max(tonumber(latest or 0), now[1] * 1000000 + now[2])
  for place, change in ipairs(changes) do
    redis.call('HSET', KEYS[1], change[1], change[2])
    redis.call('ZADD', KEYS[2], string.format('%.0f', version + place), change[1])
  end
  return string.format('%.0f', version + #changes)
end
"""

_ADD_VISIT = f"""
local now = redis.call('TIME')
local latest = redis.call('ZRANGE', KEYS[3], -1, -1, 'WITHSCORES')[2]
local version = math.max(tonumber(latest or 0), now[1] * 1000000 + now[2])
local function add_visit(events, last_visits, time, item, kind, logged, at, source)
  local earlier = redis.call('HGET', last_visits, item) or logged
  if logged ~= 'null' and tonumber(logged) > tonumber(earlier) then earlier = logged end
  if earlier ~= 'null' and tonumber(earlier) >= tonumber(time) then return '0' end
  local last = redis.call('ZRANGE', events, -1, -1, 'WITHSCORES')
  if last[1] and (not at or tonumber(last[2]) >= tonumber(at)) then
    local hash = redis.sha1hex(cjson.decode(last[1])[3])
    at, source = last[2], string.format('%.0f',
      tonumber(string.sub(hash, 1, 6), 16) * 2 ^ 28 + tonumber(string.sub(hash, 7, 13), 16))
  end
  local pause = at and time - at or math.huge
  if not at or pause < 0 or source == item then source = '0' end
  version = version + 1
  local own = string.format('%.0f', version)
  local fields = {{own, item, source, time, earlier, pause > {AWAY_SECONDS} and 1 or 0, kind}}
  redis.call('HSET', last_visits, item, time)
  redis.call('ZADD', KEYS[3], own, '[' .. table.concat(fields, ',') .. ']')
  return own
end
"""

ADD = f"""{_KEEP_RECEIPT}{_ADD_VISIT}
local function holds(events, time, id)
  for _, record in ipairs(redis.call('ZRANGEBYSCORE', events, time, time)) do
    if string.match(record, ',(%-?%d+)%]$') == id then return true end
  end
end
local writes, lifetime, receipt_expiry, purge = unpack(cjson.decode(ARGV[1]))
local counts, any_session, first = {{}}, false, version
for place, write in ipairs(writes) do
  counts[place] = 0
  for _, event in ipairs(write[1]) do
    local owner, last_visits, time, start, id, has_receipt, anonymous, visit = unpack(event)
    local expiry = anonymous and receipt_expiry or '+inf'
    if ARGV[2] and holds(KEYS[owner], time, id) then
      counts[place] = counts[place] + 1
    elseif not has_receipt or redis.call('ZADD', KEYS[1], 'NX', expiry, id) == 1 then
      local own = visit and add_visit(KEYS[owner], KEYS[last_visits], time, unpack(visit)) or '0'
      redis.call('ZADD', KEYS[owner], time, start .. ',' .. own .. ',' .. id .. ']')
      if anonymous then
        redis.call('PEXPIRE', KEYS[owner], lifetime)
        redis.call('PEXPIRE', KEYS[last_visits], lifetime)
      end
      counts[place], any_session = counts[place] + 1, any_session or anonymous
    end
  end
  for _, login in ipairs(write[2]) do
    local hash, session, user, logins, session_visits, user_visits = unpack(login)
    redis.call('SADD', KEYS[logins], hash)
    local events = redis.call('ZRANGE', KEYS[session], 0, -1, 'WITHSCORES')
    for at = 1, #events, 2 do
      redis.call('ZADD', KEYS[user], events[at + 1], events[at])
      keep_receipt(KEYS[1], events[at], '+inf')
    end
    local came = redis.call('HGETALL', KEYS[session_visits])
    for at = 1, #came, 2 do
      local known = redis.call('HGET', KEYS[user_visits], came[at])
      if not known or tonumber(known) < tonumber(came[at + 1]) then
        redis.call('HSET', KEYS[user_visits], came[at], came[at + 1])
      end
    end
    redis.call('DEL', KEYS[session], KEYS[session_visits])
  end
end
local cutoff = string.format('%.0f', first - {VISIT_SECONDS} * 1000000)
local old = math.min(redis.call('ZCOUNT', KEYS[3], '-inf', cutoff), 2 * (version - first))
if old > 0 then redis.call('ZREMRANGEBYRANK', KEYS[3], 0, old - 1) end
if any_session then redis.call('ZADD', KEYS[2], purge, purge) end
return cjson.encode(counts)
"""
READ = f"""
local lists = {{}}
for place, owner in ipairs(KEYS) do
  local events = redis.call('ZRANGE', owner, -{MOST_EVENTS_READ}, -1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
end
return '[' .. table.concat(lists, ',') .. ']'
"""
PAGE = """
local start, room = unpack(cjson.decode(ARGV[1]))
local lists = {}
for place, owner in ipairs(KEYS) do
  local events = redis.call('ZRANGE', owner, start, start + room - 1)
  lists[place] = '[' .. table.concat(events, ',') .. ']'
  start, room = 0, room - #events
  if room == 0 then break end
end
return '[' .. table.concat(lists, ',') .. ']'
"""
# The owners that may have events from a time and a receipt on. Redis must not be kept for long, so
# once it has sifted many, it answers yes.
ACTIVE = f"""
local since, received = unpack(cjson.decode(ARGV[1]))
local places, room = {{}}, {_MOST_SIFTED}
for place, owner in ipairs(KEYS) do
  local count = redis.call('ZCOUNT', owner, since, '+inf')
  local is_active = count > room or (count > 0 and received == 0)
  if count > 0 and not is_active then
    room = room - count
    for _, record in ipairs(redis.call('ZRANGE', owner, -count, -1)) do
      is_active = is_active or tonumber(string.match(record, ',(%d+),')) >= received
    end
  end
  if is_active then table.insert(places, place - 1) end
end
return '[' .. table.concat(places, ',') .. ']'
"""
CHANGE = f"""{_PUT_CHANGES}
put_changes(cjson.decode(ARGV[1]))
return 'null'
"""
CHANGES_AFTER = f"""
local found = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[1], '+inf',
  'WITHSCORES', 'LIMIT', 0, {CHANGES_PAGE})
local page = {{}}
for at = 1, #found, 2 do
  page[#page + 1] = {{found[at], redis.call('HGET', KEYS[1], found[at]) or 'null', found[at + 1]}}
end
return cjson.encode(page)
"""

VISITS_AFTER = f"""
local found = redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf',
  'LIMIT', 0, {VISITS_PAGE})
return '[' .. table.concat(found, ',') .. ']'
"""

# A full Redis refuses a script only at its first write, and never a deletion. So each of the
# scripts below starts with one.
ERASE = f"""{_KEEP_RECEIPT}{_PUT_CHANGES}
local tombstones, hashes, receipt_expiry, most = unpack(cjson.decode(ARGV[1]))
local found = 0
for at = 7, #KEYS, 2 do
  local events = redis.call('ZRANGE', KEYS[at], 0, -1)
  found = found + redis.call('DEL', KEYS[at], KEYS[at + 1])
  for _, record in ipairs(events) do
    keep_receipt(KEYS[3], record, receipt_expiry)
    local visit = string.match(record, ',(%d+),%-?%d+%]$')
    if visit then redis.call('ZREMRANGEBYSCORE', KEYS[6], visit, visit) end
  end
end
for _, hash in ipairs(hashes) do found = found + redis.call('SREM', KEYS[5], hash) end
local version = put_changes(tombstones)
if found > 0 then redis.call('SET', KEYS[4], version) end
return cjson.encode(redis.call('SRANDMEMBER', KEYS[5], most))
"""
DUE = """
local now, most = unpack(cjson.decode(ARGV[1]))
local expired = math.min(redis.call('ZCOUNT', KEYS[1], '-inf', now), most)
if expired > 0 then redis.call('ZREMRANGEBYRANK', KEYS[1], 0, expired - 1) end
local purge = redis.call('ZREVRANGEBYSCORE', KEYS[3], now, '-inf', 'LIMIT', 0, 1)[1]
return cjson.encode({expired, redis.call('GET', KEYS[2]) or '', purge or ''})
"""
PURGED = """
local erasure, purge = unpack(cjson.decode(ARGV[1]))
if redis.call('GET', KEYS[1]) == erasure then redis.call('DEL', KEYS[1]) end
if purge ~= '' then redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', purge) end
return 'null'
"""
MOVE_RECEIPTS = """
local now, ids = unpack(cjson.decode(ARGV[1]))
for at, id in ipairs(ids) do
  local left = redis.call('TTL', KEYS[at])
  if redis.call('DEL', KEYS[at]) == 1 then redis.call('ZADD', KEYS[#KEYS], 'NX', now + left, id) end
end
"""
SET_FORMAT = f"""
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], {FORMAT_VERSION})
if ARGV[1] == '1' then redis.call('SET', KEYS[2], 1, 'NX') end
"""
