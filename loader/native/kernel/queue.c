/* The queue from which the engine's threads take their work, in the order of its arrival. */
#include <pthread.h>
#include <stdlib.h>

#include "batch.h"

/* Either a function that `starts` threads are still to begin, or with no `run`, a task in Python. */
typedef struct Entry {
    struct Entry *next;
    void (*run)(void *);
    void *argument;
    int starts, unfinished;
    pthread_cond_t finished;
} Entry;

struct Queue {
    pthread_mutex_t lock;
    pthread_cond_t not_empty;
    Entry *first, *last;
};

Queue *new_queue(void) {
    Queue *queue = malloc(sizeof *queue);
    if (queue) *queue = (Queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, NULL};
    return queue;
}

/* No call is in progress, so any entries that remain are tasks in Python. */
void free_queue(Queue *queue) {
    for (Entry *entry; (entry = queue->first); free(entry)) queue->first = entry->next;
    free(queue);
}

static void append(Queue *queue, Entry *entry) {
    *(queue->first ? &queue->last->next : &queue->first) = entry;
    queue->last = entry;
    for (int i = 0; i < entry->starts; i++) pthread_cond_signal(&queue->not_empty);
}

bool announce_task(Queue *queue) {
    Entry *entry = malloc(sizeof *entry);
    if (!entry) return false;
    *entry = (Entry){.starts = 1};
    pthread_mutex_lock(&queue->lock);
    append(queue, entry);
    pthread_mutex_unlock(&queue->lock);
    return true;
}

void run_on_threads(Queue *queue, int count, void (*run)(void *), void *argument) {
    Entry entry = {NULL, run, argument, count, count, PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&queue->lock);
    append(queue, &entry);
    while (entry.unfinished) pthread_cond_wait(&entry.finished, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_destroy(&entry.finished);
}

void work_until_task(Queue *queue) {
    pthread_mutex_lock(&queue->lock);
    for (;;) {
        while (!queue->first) pthread_cond_wait(&queue->not_empty, &queue->lock);
        Entry *entry = queue->first;
        if (!--entry->starts) queue->first = entry->next;
        pthread_mutex_unlock(&queue->lock);
        if (!entry->run) {
            free(entry);
            return;
        }
        entry->run(entry->argument);
        pthread_mutex_lock(&queue->lock);
        if (!--entry->unfinished) pthread_cond_signal(&entry->finished);
    }
}
